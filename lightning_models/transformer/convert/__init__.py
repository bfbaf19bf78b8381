"""Reading the models of fairseq and Transformers, and writing CTranslate2's."""
