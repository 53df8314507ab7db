"""The fitted model, and the formats that it is stored in."""
