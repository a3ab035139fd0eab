from tests.support import card

card.inherited()  # a child of a process that has the simulated card gets one too, ahead of torch
