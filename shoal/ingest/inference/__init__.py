"""What a text file does not say of itself: its header, and its columns' types and spellings."""
