from prmdb.learning.backtest.run import backtest

__all__ = ["backtest"]
