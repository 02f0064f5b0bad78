from neuronx_distributed_inference.models import NeuronLlamaForCausalLM

_TYPES = ("llama", "llama4", "mllama", "mistral", "mixtral", "pixtral", "dbrx", "qwen2", "qwen3", "gemma3", "gpt_oss")
MODEL_TYPES = {name: {"causal-lm": NeuronLlamaForCausalLM} for name in _TYPES}
