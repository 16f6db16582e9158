"""The planner, which chooses the engine for an inference problem."""
