"""One cache over many GPUs and hosts, on Ray. Needs the extra `cluster`."""
