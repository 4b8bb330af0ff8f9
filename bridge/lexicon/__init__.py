"""How words sound. A published model has no lexicon or tree, so both are recovered from its graph, and new words are
spelled with them. docs/vocabulary.md describes the method.
"""
