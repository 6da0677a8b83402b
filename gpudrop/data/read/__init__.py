"""From the names that a person gives to the text, records and token ids that the files hold."""
