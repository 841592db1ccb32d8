"""Random prompts, which no cache has seen."""

import random

# Common nouns, each one token in most vocabularies, so that a prompt's length follows its count of words.
_WORDS = """
air animal answer area baby bank bed bird blood board boat body book box boy bridge brother building car card
chair child church city class cloud coast coffee color corner country court dance day dinner doctor dog door
dream earth edge engine evening eye face family farm father field fire fish floor flower food forest friend
fruit game garden gift girl glass gold ground group hair hand head heart hill history home horse hotel hour
house ice island kitchen king lake land letter light line machine map market milk money month moon morning
mother mountain music name night ocean office paper park party people picture plant queen question radio rain
river road rock room salt school sea season shadow ship sister sky snow song sound star station stone storm
story street summer sun table teacher town train tree valley village voice wall water wheel wind window winter
""".split()  # noqa: SIM905


def random_words(count: int) -> str:
    return " ".join(random.SystemRandom().choices(_WORDS, k=count))
