#include "support/cache.h"

#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "support/error.h"
#include "support/hash.h"

namespace fusile {
namespace {

namespace fs = std::filesystem;

class CacheTest : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(root_); }

  static std::string value_of(int number) { return std::string(2000 + number, static_cast<char>('a' + number % 26)); }
  fs::path only_file() const { return *fs::directory_iterator(folder_); }
  static pid_t in_child(const std::function<bool()>& work) {
    const pid_t child = fork();
    if (child == 0) _exit(work() ? 0 : 1);
    return child;
  }
  static bool succeeds(pid_t child) {
    int status = 0;
    return waitpid(child, &status, 0) == child && status == 0;
  }

  fs::path root_ = fs::temp_directory_path() /
                   text("fusile-cache-test-", getpid(), testing::UnitTest::GetInstance()->current_test_info()->name());
  fs::path folder_ = root_ / "cache";
  Cache cache_{folder_, 1 << 20};
};

TEST(Fingerprint, IsTheSameInEveryRelease) { EXPECT_EQ(fingerprint("fusile"), "19b72ffe37695cc0"); }

TEST_F(CacheTest, KeepsBytesForItsOwnerAlone) {
  const std::string bytes("a\0\nb", 4);
  EXPECT_EQ(cache_.find("key"), std::nullopt);
  cache_.store("key", bytes);
  EXPECT_EQ(Cache(folder_, 1 << 20).find("key"), bytes);
  EXPECT_EQ(cache_.find("other"), std::nullopt);
  EXPECT_EQ(fs::status(folder_).permissions(), fs::perms::owner_all);
  fs::permissions(only_file(), fs::perms::others_write, fs::perm_options::add);
  EXPECT_EQ(cache_.find("key"), std::nullopt);
}

TEST_F(CacheTest, NoticesEveryFlippedBitAndEveryCut) {
  cache_.store("key", "machine code");
  const fs::path file = only_file();
  std::ifstream stream(file, std::ios::binary);
  const std::string whole{std::istreambuf_iterator<char>(stream), {}};
  for (size_t bit = 0; bit < 8 * whole.size(); ++bit) {
    std::string damaged = whole;
    damaged[bit / 8] = static_cast<char>(damaged[bit / 8] ^ 1 << bit % 8);
    for (const std::string& bytes : {damaged, whole.substr(0, bit / 8)}) {
      std::ofstream(file, std::ios::binary) << bytes;
      ASSERT_EQ(cache_.find("key"), std::nullopt) << bit;
    }
  }
  EXPECT_EQ(cache_.find_or_make("key", [] { return "again"; }), "again");
  EXPECT_EQ(cache_.find("key"), "again");
}

TEST_F(CacheTest, IgnoresAnEntryUnderAnotherKeysName) {
  cache_.store("one", "code");
  fs::rename(only_file(), folder_ / (fingerprint("two") + only_file().extension().string()));
  EXPECT_EQ(cache_.find("two"), std::nullopt);
}

TEST_F(CacheTest, StaysWithinItsBoundAndSparesOtherFiles) {
  const Cache small(folder_, 100'000);
  small.store("favourite", "kept");
  std::ofstream(folder_ / "notes.txt") << "mine";
  for (int i = 0; i < 200; ++i) {
    small.store(text(i), value_of(i));
    std::this_thread::sleep_for(std::chrono::milliseconds(1));  // files keep time coarsely
    ASSERT_EQ(small.find("favourite"), "kept");
    ASSERT_LE(small.shrink_to(1 << 30), 100'000);
  }
  EXPECT_EQ(small.find("0"), std::nullopt);
  EXPECT_EQ(small.find("199"), value_of(199));
  EXPECT_EQ(small.shrink_to(0), 0);
  EXPECT_EQ(only_file().filename(), "notes.txt");
}

TEST_F(CacheTest, TouchesNothingWhenOff) {
  EXPECT_EQ(Cache(folder_, 0).find_or_make("key", [] { return "made"; }), "made");
  EXPECT_FALSE(fs::exists(folder_));
}

TEST_F(CacheTest, ServesEightProcessesWhileOthersAreKilled) {
  const Cache crowded(folder_, 60'000);
  const auto churn = [&](int rounds) {
    for (int i = 0; i < rounds; ++i) {
      if (crowded.find_or_make(text(i % 40), [&] { return value_of(i % 40); }) != value_of(i % 40)) return false;
    }
    return true;
  };
  std::vector<pid_t> workers(8);
  for (pid_t& worker : workers) worker = in_child([&] { return churn(1000); });
  for (int i = 0; i < 20; ++i) {
    const pid_t victim = in_child([&] { return churn(1 << 30); });
    std::this_thread::sleep_for(std::chrono::microseconds(500 * i));
    kill(victim, SIGKILL);
    EXPECT_FALSE(succeeds(victim));
  }
  EXPECT_THAT(workers, testing::Each(testing::Truly(succeeds)));
  EXPECT_TRUE(churn(100));
}

TEST_F(CacheTest, AFullDiskLeavesNoEntry) {
  EXPECT_TRUE(succeeds(in_child([&] {
    const rlimit limit{1000, 1000};
    return signal(SIGXFSZ, SIG_IGN) != SIG_ERR && setrlimit(RLIMIT_FSIZE, &limit) == 0 &&
           cache_.find_or_make("key", [] { return value_of(0); }) == value_of(0);
  })));
  EXPECT_TRUE(fs::is_empty(folder_));
}

TEST_F(CacheTest, AFolderThatCannotBeMadeIsOnlyAMiss) {
  fs::create_directories(root_);
  std::ofstream(root_ / "file") << "in the way";
  EXPECT_EQ(Cache(root_ / "file" / "cache", 1 << 20).find_or_make("key", [] { return "made"; }), "made");
}

}  // namespace
}  // namespace fusile
