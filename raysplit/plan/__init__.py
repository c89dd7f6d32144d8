"""Which rows make each update, and which rank gets them. Pure: numbers in, numbers out."""
