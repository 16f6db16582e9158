"""Seeded crossed models of ratings, and their posteriors by dense linear algebra."""

import numpy as np
import pandas as pd

MODEL = """
parameters: {{slope: 0.7}}
classes:
  Site:
    table: site
    attributes: {{intercept: {{p: {{normal: 3, sd: 10}}}}}}
  Genre:
    table: genre
    attributes: {{effect: {{p: {{normal: 0, sd: 0.8}}}}}}
  Item:
    table: item
    references: {{genre: {{to: Genre, via: genre_id}}}}
    attributes: {{effect: {{p: {{normal: genre.effect, sd: 0.5}}}}}}
  Rater:
    table: rater
    attributes:
      bias: {{p: {{normal: 0, sd: 0.6}}}}
      taste: {{p: {{normal: 0.5 * bias, sd: 0.3}}}}
  Rating:
    table: rating
    references:
      site: {{to: Site, via: site_id}}
      item: {{to: Item, via: item_id}}
      rater: {{to: Rater, via: rater_id}}
      rival: {{to: Rater, via: rival_id, fill: none}}
    attributes:
      y: {{p: {distribution}}}
"""
SCORE = "site.intercept + item.effect + rater.bias + (slope + rater.taste) * x"
RIVAL_TERM = " - coalesce(rival.bias, 0)"
LATENTS = ("Site.intercept", "Genre.effect", "Item.effect", "Rater.bias", "Rater.taste")


class CrossedCase:
    """Random `tables`, and the exact posterior of `LATENTS` and of each rating under `model_text`."""

    def __init__(self, seed, has_rivals=False, rater_count=40, item_count=25, row_count=900):
        rng, genre_count = np.random.default_rng(seed), 3
        genres = rng.integers(genre_count, size=item_count)
        # The last rater and the last item have no rating.
        raters, rivals = rng.integers(rater_count - 1, size=(2, row_count))
        items = (rng.random(row_count) ** 2 * (item_count - 1)).astype(int)
        has_rival, x = has_rivals & (rng.random(row_count) < 0.6), rng.normal(size=row_count)
        self.noise, self.y = rng.uniform(0.5, 1.5, row_count), rng.normal(3, 1.5, row_count)
        self.y[rng.random(row_count) < 0.3] = np.nan
        self.score = SCORE + RIVAL_TERM * has_rivals
        self.model_text = MODEL.format(distribution=f"{{normal: '{self.score}', sd: noise}}")
        ratings = {"id": np.arange(row_count), "site_id": 0, "item_id": items, "rater_id": raters, "x": x}
        ratings |= {"rival_id": pd.Series(rivals, dtype="Int64").where(has_rival), "noise": self.noise, "y": self.y}
        self.tables = {
            "site": pd.DataFrame({"id": [0]}),
            "genre": pd.DataFrame({"id": np.arange(genre_count)}),
            "item": pd.DataFrame({"id": np.arange(item_count), "genre_id": genres}),
            "rater": pd.DataFrame({"id": np.arange(rater_count)}),
            "rating": pd.DataFrame(ratings).convert_dtypes(),
        }
        sizes = [1, genre_count, item_count, rater_count, rater_count]
        site, genre, item, bias, taste = np.split(np.eye(sum(sizes)), np.cumsum(sizes)[:-1])
        prior = np.vstack([site / 10, genre / 0.8, (item - genre[genres]) / 0.5, bias / 0.6, (taste - bias / 2) / 0.3])
        self.design = site + item[items] + bias[raters] + x[:, None] * taste[raters] - has_rival[:, None] * bias[rivals]
        self.offsets, is_observed = 0.7 * x, ~np.isnan(self.y)
        scaled = (self.design / self.noise[:, None])[is_observed]
        self.covariance = np.linalg.inv(prior.T @ prior + scaled.T @ scaled)
        residuals = ((self.y - self.offsets) / self.noise)[is_observed]
        self.means = self.covariance @ (site[0] * 3 / 100 + scaled.T @ residuals)
        self.sds = np.sqrt(self.covariance.diagonal())

    def compute_scores(self):
        """Return the mean and the sd of each rating's score."""
        variances = np.einsum("ij,jk,ik->i", self.design, self.covariance, self.design)
        return self.offsets + self.design @ self.means, np.sqrt(variances)

    def compute_ratings(self):
        """Return the mean and the sd of each rating, which are its value and 0 if it is observed."""
        (means, sds), is_hidden = self.compute_scores(), np.isnan(self.y)
        return np.where(is_hidden, means, self.y), np.hypot(sds, self.noise) * is_hidden
