"""Static analyses that the passes and the planner share."""
