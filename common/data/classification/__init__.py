"""Text classification: labelled texts and FAQs, the pretrained encoder, predictions and scores."""
