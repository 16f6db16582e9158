# Raters and what they rate. Each rater has a hidden leniency and each item a hidden quality, and a rating follows
# from the two. So an item is not marked down for having met harsh raters. A NULL rating is one to forecast.
#
#   prmdb learn ratings.yaml --out fitted.yaml
#   prmdb query fitted.yaml Item.quality --top 10
#   prmdb backtest ratings.yaml --target Rating.rating

parameters:                           # all on the scale of the log odds of a higher rating
  leniency_spread: 0.6                # the sd of the leniencies
  quality_spread: 0.8                 # the sd of the qualities
  cut1: -1.5                          # the thresholds between each rating and the next
  cut2: -0.5
  cut3: 0.5
  cut4: 1.5

classes:
  RatingsInput:                       # the only class that reads your table
    sql: SELECT rater, item, rating FROM ratings

  Rater:
    sql: SELECT DISTINCT rater AS id FROM RatingsInput
    attributes:
      leniency:
        p: {normal: 0, sd: leniency_spread}

  Item:
    sql: SELECT DISTINCT item AS id FROM RatingsInput
    attributes:
      quality:
        p: {normal: 0, sd: quality_spread}

  Rating:
    sql: SELECT row AS id, rater AS rater_id, item AS item_id, * EXCLUDE (row, rater, item) FROM RatingsInput
    references:
      rater: {to: Rater, via: rater_id, inverse: ratings}
      item: {to: Item, via: item_id, inverse: ratings}
    attributes:
      rating:
        states: [1, 2, 3, 4, 5]
        p:
          ordered_logit: rater.leniency + item.quality
          cuts: [cut1, cut2, cut3, cut4]
