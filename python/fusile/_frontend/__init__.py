"""From Dynamo's graph to the compiler's."""
