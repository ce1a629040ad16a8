"""Cell swaps: copy cells of other images' feature maps into the query's until the predicted class changes."""
