"""The openvino entrypoint: OpenVINO GenAI's continuous batching, on an export or on a checkpoint that we export."""
