"""What the controller, the workers and the host program have in common. It imports none of them."""
