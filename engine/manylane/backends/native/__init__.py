"""What a backend is made of whose layers become steps on a tape, which machine code walks."""
