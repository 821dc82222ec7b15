"""From requirements to exact packages, and the one tree that they make."""
