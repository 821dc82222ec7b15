"""Jobs that go on in a new allocation: their script's side, and the batch system's."""
