"""The networks, their objectives, and the one loop that trains them."""
