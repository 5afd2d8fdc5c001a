"""What the library chooses when it is given no option: the form of a step, and the towers."""
