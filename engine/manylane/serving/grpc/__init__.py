"""The Open Inference Protocol over gRPC, from the extra `grpc`."""
