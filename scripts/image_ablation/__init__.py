"""The studies and the training variants of ablate_image_recipe.py."""
