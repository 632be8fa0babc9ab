from tests.evals.fitting.messages import encoder_files

__all__ = ["encoder_files"]
