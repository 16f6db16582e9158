classes:
  Coin:
    table: coin
    attributes:
      heads: {p: bias}
