"""Between text and ids: vocabularies, tokenizers and languages."""
