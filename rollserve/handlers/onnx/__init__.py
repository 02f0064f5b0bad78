"""An ONNX file that reads no text, as DJL's OnnxRuntime engine serves it."""
