"""The parts of train.py. docs/training.md says what each file does."""
