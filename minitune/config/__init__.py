"""A run's settings (`settings.py`), and reading them from YAML and the command line (`reader.py`, with its helpers)."""

from minitune.config.settings import Config, DataConfig, LoraConfig, ModelConfig, Source, TrainConfig, as_sources

__all__ = ["Config", "DataConfig", "LoraConfig", "ModelConfig", "Source", "TrainConfig", "as_sources"]
