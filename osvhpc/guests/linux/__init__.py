"""The built-in Linux guest, and what cloud images share with it."""
