QUANTIZATION_METHODS = ["awq", "fp8", "gptq"]
