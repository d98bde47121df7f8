"""The config classes of the natively implemented architectures."""

from playground.architectures.gemma3 import Gemma3Config
from playground.architectures.gpt2 import Gpt2Config
from playground.architectures.llama import LlamaConfig, MistralConfig, Qwen2Config, Qwen3Config
from playground.architectures.lstm import LstmConfig
from playground.architectures.qrnn import QrnnConfig
from playground.architectures.smollm3 import SmolLm3Config
from playground.architectures.transformer_config import TransformerConfig
from playground.architectures.transformer_xl import TransformerXlConfig

ModelConfig = LstmConfig | QrnnConfig | TransformerXlConfig  # The config types in model.json.
# Config classes by the `model_type` in config.json.
TRANSFORMER_CONFIGS: dict[str, type[TransformerConfig]] = {
    "gemma3": Gemma3Config,
    "gemma3_text": Gemma3Config,
    "gpt2": Gpt2Config,
    "llama": LlamaConfig,
    "mistral": MistralConfig,
    "qwen2": Qwen2Config,
    "qwen3": Qwen3Config,
    "smollm3": SmolLm3Config,
}
