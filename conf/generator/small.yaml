defaults:
  - /schema/SmallGeneratorSettings@_here_
