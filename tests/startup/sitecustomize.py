"""Runs at the start of each test's subprocess, and of each test process through conftest.py."""

import gc

# At the default of 2,000, collections over the objects of torch and scikit-learn take a tenth of the time.
gc.set_threshold(20_000)
