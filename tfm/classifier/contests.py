"""The name by which pickles of earlier releases refer to `PairClassifier`."""

from tfm.classifier.one_vs_one import PairClassifier as Contest

__all__ = ["Contest"]
