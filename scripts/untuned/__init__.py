"""The parts of scripts/suite.py."""
