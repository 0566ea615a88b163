"""What a run is doing, as figures and in words."""
