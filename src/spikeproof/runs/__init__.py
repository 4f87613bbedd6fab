"""What a run is: its recipe, its model and its folder."""
