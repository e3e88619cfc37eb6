"""The only code that knows gRPC, protobuf or Snappy."""
