cmake_minimum_required(VERSION 3.25)
project(Examples LANGUAGES CXX)

find_package(Fusile REQUIRED)
add_executable(softmax softmax.cpp)
target_link_libraries(softmax PRIVATE Fusile::fusile)

add_executable(chat chat.cpp)
target_link_libraries(chat PRIVATE Fusile::runtime)
