"""Cases, peers, timing and parity checks, shared by the commands, the benchmark suites and the tests."""
