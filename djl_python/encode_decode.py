from rollserve.worker.djl.api.encode_decode import decode, encode

__all__ = ["decode", "encode"]
