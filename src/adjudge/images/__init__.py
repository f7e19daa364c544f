"""From the images in a request to what a vision tower reads. Pillow is imported only when there is an image."""
