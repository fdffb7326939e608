"""What a run would hold on each device, worked out from its config alone."""
