# deit_base with Muon, and each teacher output used three times. ImageNet's cache takes 11 GB.
config: deit_base
optim: {name: muon}
cache: {views: 100}
