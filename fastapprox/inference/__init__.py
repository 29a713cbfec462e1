"""What all kinds of model share: their interface, and the methods that serve any of them."""
