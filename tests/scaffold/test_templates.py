"""`init` maps a template's roles to the user's columns and values, or raises an error that lists the candidates."""

import math
from pathlib import Path

import pytest

import prmdb
from prmdb.model.loader import load_model
from prmdb.scaffold.templates import load_template

GAMES = ["2024-08-10,Ajax,PSV,2,1", "2024-08-17,PSV,AZ,0,0", "2024-11-24,AZ,Ajax,1,3", "2024-11-30,PSV,Ajax,,"]
ANSWERS = "who,what,mark\n" + "".join(f"{who},{what},{{}}\n" for who in "ab" for what in "xyz")


def format_csv(header, rows=GAMES):
    return "\n".join([header, *rows, ""])


def init_role_columns(db, template, check=False, **options):
    """Run `init` with `template`, and return the column assigned to each role. `check` validates the model too."""
    frame = prmdb.init(db, template, **options)
    if check:
        prmdb.open("model.yaml").check()
    return frame.column.tolist()


def load_states(name, attribute):
    return list(map(str, load_model(Path("model.yaml")).classes[name].attributes[attribute].states))


@pytest.mark.parametrize("name", ["league", "margins", "matches", "ratings", "items"])
def test_template_roles_match_selected_columns(name):
    template = load_template(name)
    Path("template.yaml").write_text(template.text)
    first = next(iter(load_model(Path("template.yaml")).classes.values()))
    assert first.sql.named_selects == [*template.columns, *["period"] * template.is_game]


@pytest.mark.parametrize(
    "header",
    [
        "Date,HomeTeam,AwayTeam,FTHG,FTAG",
        "kick off,team1,team2,score1,score2",
        "Spieltag,home_team_name,visitor,goals_home,goals_away",
        "when,host_id,guest_id,Home Score (full time),Away Score (full time)",
    ],
)
def test_league_roles_match_alternative_column_names(write_csv_files, header):
    assert init_role_columns(
        write_csv_files(fixtures=format_csv(header), clubs="name\nAjax\n"), "league"
    ) == header.split(",")


def test_ambiguous_roles_raise_with_candidates(write_csv_files, query_input, run_command):
    write_csv_files(first=format_csv("day,a,b,x,y"), second=format_csv("day,a,b,x,y"))
    line = ["init", "--db", "data", "--template", "league"]
    assert "first, second suit league equally" in run_command(*line)[1]
    exit_code, output = run_command(*line, "--table", "first")
    assert (exit_code, "home_goals could be x, y" in output, Path("model.yaml").exists()) == (1, True, False)
    column_options = ["--column", "home=B", "--column", "away=a", "--column", "home_goals=y", "--format", "csv"]
    assert "away_goals,first,x,its contents" in run_command(*line, "--table", "first", *column_options)[1]
    assert query_input("SELECT concat(home, home_goals, away_goals) FROM Input WHERE row = 1") == "PSV12"


@pytest.mark.parametrize(
    ("template", "column", "message"),
    [
        ("lige", {}, "use one of league, margins, matches, ratings, items"),
        (None, {"home": "a"}, "only a template has roles"),
        ("league", {"hom": "a"}, "did you mean home"),
        ("league", {"home": "hots"}, "no column hots\n.*did you mean host"),
        ("league", {"home": "host", "away": "host"}, "host has another role too"),
        ("league", {"home_goals": "host"}, "host cannot be home_goals: it has 'AZ', which is not a whole number"),
        ("league", {"date": "hg"}, "hg cannot be date: it is of type BIGINT"),
        ("league", {"home": "lower(hots)"}, "hots"),
        ("league", {"home": "(SELECT max(host) FROM games)"}, "nor is that one SQL expression"),
        ("league", {"home": "1) FROM games WHERE (true"}, "nor is that one SQL expression"),
    ],
)
def test_invalid_template_or_column_is_refused(write_csv_files, template, column, message):
    with pytest.raises(prmdb.PrmdbError, match=message):
        prmdb.init(write_csv_files(games=format_csv("date,host,guest,hg,ag")), template, column=column)


def test_name_matched_column_with_invalid_cell_is_refused(write_csv_files):
    rows = [f"{game},1" for game in [*GAMES, "2024-12-01,AZ,PSV,P,1"]]
    with pytest.raises(prmdb.QuestionError, match="home_goals cannot be home_goals: it has 'P'"):
        prmdb.init(write_csv_files(games=format_csv("date,home,away,home_goals,away_goals,round", rows)), "league")


def test_role_accepts_sql_expression_and_date_is_optional(write_csv_files, query_input):
    goals = {"home_goals": "split_part(score, ':', 1)", "away_goals": "split_part(score, ':', 2)"}
    init_role_columns(write_csv_files(games="home,away,score\nA,B,2:1\nB,A,\n"), "league", column=goals)
    assert query_input("SELECT home_goals * 10 + away_goals FROM Input WHERE row = 1") == 21


def test_rows_without_date_are_excluded_with_note(write_csv_files, query_input):
    notes = prmdb.init(
        write_csv_files(games=format_csv("date,home,away,hg,ag", [*GAMES, ",AZ,PSV,,"])), "league"
    ).attrs["notes"]
    assert "leaves out 1 of the 5 rows, for having no date" in notes[0]
    assert query_input("SELECT count(*) FROM Input") == 4


def test_high_scores_widen_the_states(write_csv_files):
    init_role_columns(
        write_csv_files(games=format_csv("date,home,away,hg,ag", ["2024-01-01,A,B,31,20", "2024-01-02,B,A,25,30"])),
        "league",
    )
    assert int(load_states("game", "home_goals")[-1]) > 31
    assert float(load_model(Path("model.yaml")).parameters["base"]) == pytest.approx(math.log(26.5), abs=0.25)


@pytest.mark.parametrize(
    ("marks", "scale"),
    [
        ("0.5 5 2.5 5 NA 1", "0.5 1 2.5 5"),
        ("1 0 1 1 0 0", "0 1"),
        ("true false true true NA true", "False True"),
        ("Good Poor Excellent NA Fair Good", "Poor Fair Good Excellent"),
        ("10 2 7 4 9 3", "2 3 4 7 9 10"),
    ],
)
def test_rating_states_follow_observed_scale(write_csv_files, marks, scale):
    assert init_role_columns(
        write_csv_files(t=ANSWERS.format(*marks.split())), "ratings", True, column={"rater": "who"}
    ) == [
        "who",
        "what",
        "mark",
    ]
    assert load_states("rating", "rating") == scale.split()


def test_texts_of_unknown_order_are_not_guessed_to_be_a_scale(write_csv_files):
    with pytest.raises(prmdb.QuestionError, match="has the texts meh, wow, of unknown order"):
        prmdb.init(
            write_csv_files(t=ANSWERS.format(*["wow", "meh"] * 3)), "ratings", column={"rater": "who", "item": "what"}
        )


@pytest.mark.parametrize("marks", ["1 0 1 1 0 0", "Y n y Y N N", "right wrong right right wrong wrong", "T F T T F F"])
def test_items_template_accepts_boolean_spellings(write_csv_files, query_input, marks):
    init_role_columns(write_csv_files(t=ANSWERS.format(*marks.split())), "items", column={"student": "who"})
    assert query_input("SELECT string_agg(correct::INT, '' ORDER BY row) FROM Input") == "101100"


def test_items_template_accepts_wide_format(write_csv_files, query_input):
    assert init_role_columns(write_csv_files(test="pupil,q1,q2,q3\nAnn,1,1,0\nBo,0,1,\n"), "items")[0] == "pupil"
    right = "SELECT string_agg(student || question, ' ' ORDER BY row) FROM Input WHERE correct"
    assert query_input(right) == "Annq1 Annq2 Boq2"


def test_ambiguous_dates_require_explicit_format(write_csv_files, query_input):
    write_csv_files(games=format_csv("date,home,away,hg,ag", ["03/04/21,A,B,1,0", "05/06/21,B,A,,"]))
    with pytest.raises(prmdb.QuestionError, match=r"games.csv:2, where date is 03/04/21(.|\n)*strptime"):
        prmdb.init("data", "league")
    init_role_columns("data", "league", column={"date": "strptime(date, '%d/%m/%y')"})
    assert query_input("SELECT min(date)::VARCHAR FROM Input") == "2021-04-03"


def test_tables_may_have_the_names_of_the_templates_classes(write_csv_files):
    answers = ANSWERS.format(*"101100").replace("who,what,mark", "person,item,score")
    others = dict.fromkeys(["form", "student", "question", "rater", "item", "rating"], "id\n1\n")
    db = write_csv_files(game=format_csv("day,host,guest,hg,ag"), answer=answers, **others)
    assert init_role_columns(db, "league", check=True)[0] == "day"
    assert (
        init_role_columns(db, "ratings", check=True)
        == init_role_columns(db, "items", check=True)
        == ["person", "item", "score"]
    )


def test_unmodified_league_template_runs_with_table_named_game(write_csv_files):
    db = write_csv_files(results=format_csv("date,home,away,home_goals,away_goals"), game="team,period\nx,1\n")
    Path("league.yaml").write_text(load_template("league").text)
    assert list(prmdb.open("league.yaml", db=db).check().rows) == [4, 4, 3, 3, 1]


def test_case_variants_of_key_are_reported(write_csv_files):
    db = write_csv_files(games=format_csv("date,home,away,hg,ag", [*GAMES, "2024-12-01,AZ,ajax,1,1"]))
    assert prmdb.init(db, "league").attrs["notes"][0].startswith("'Ajax' and 'ajax' count as two")


@pytest.mark.parametrize(
    ("name", "values"),
    [("neutral", "TRUE FALSE FALSE NA"), ("is_neutral", "1 0 0 0"), ("location", "Neutral Home Home Home")],
)
def test_neutral_venue_spellings(write_csv_files, query_input, name, values):
    rows = [f"{game},{value}" for game, value in zip(GAMES, values.split(), strict=True)]
    assert (
        init_role_columns(write_csv_files(games=format_csv(f"date,home,away,hg,ag,{name}", rows)), "league")[5] == name
    )
    assert query_input("SELECT string_agg(neutral::INT, '' ORDER BY row) FROM Input") == "1000"


def test_boolean_column_is_not_guessed_to_be_the_neutral_flag(write_csv_files):
    db = write_csv_files(games=format_csv("date,home,away,hg,ag,televised", [f"{game},true" for game in GAMES]))
    assert "televised" not in init_role_columns(db, "league")


def test_unused_columns_and_tables_are_named(write_csv_files, query_input):
    rows = [f"{game},2024,H" for game in GAMES]
    db = write_csv_files(games=format_csv("date,home,away,hg,ag,season,result", rows), clubs="name\nAjax\n")
    notes = " ".join(prmdb.init(db, "league").attrs["notes"])
    assert "leaves out the columns season, result" in notes
    assert "leaves out clubs" in notes
    # `season` is forwarded as a plain column. `result` is not, since it would observe the attribute of that name.
    assert query_input("SELECT max(season) FROM Input") == 2024
    assert "result" not in load_model(Path("model.yaml")).classes["leagueinput"].sql.named_selects


def test_fixture_list_adds_only_the_unplayed_games(write_csv_files, query_input):
    fixtures = "Round,Date,Host,Guest\n1,2024-08-10,Ajax,PSV\n9,2025-01-04,AZ,PSV\n"
    init_role_columns(
        write_csv_files(played=format_csv("date,home,away,hg,ag"), schedule=fixtures), "league", check=True
    )
    games = "SELECT string_agg(concat(home, home_goals), ' ' ORDER BY row) FROM Input"
    assert query_input(games) == "Ajax2 PSV0 AZ1 PSV AZ"


def test_fixture_list_alone_is_forecast_from_the_prior(write_csv_files):
    frame = prmdb.init(write_csv_files(games="date,home,away\n2025-01-04,AZ,PSV\n"), "league")
    assert "every forecast is the prior" in frame.attrs["notes"][0]
    away, _, home = prmdb.open("model.yaml").query("Game[1].result").probability
    assert home > away + 0.05


def test_unparsed_score_column_is_not_taken_for_a_fixture_list(write_csv_files):
    with pytest.raises(prmdb.PrmdbError, match="no column looks like home_goals"):
        prmdb.init(write_csv_files(games="home,away,score\nA,B,2:1\nB,A,0:0\n"), "league")


@pytest.mark.parametrize(
    ("header", "rows", "expected"),
    [
        ("white,black,result", "A,B,1-0 B,A,1/2-1/2 B,A,0-1 A,B,*", "Awin Bdraw Bloss A"),
        ("player1,player2,outcome", "A,B,1 B,A,0.5 B,A,0", "Awin Bdraw Bloss"),
        ("home,away,FTR", "A,B,H B,A,D B,A,A", "Awin Bdraw Bloss"),
        ("white_id,black_id,winner", "x,y,white y,x,draw y,x,black", "xwin ydraw yloss"),
        ("team1,team2,winner", "Ann,Bo,Ann Bo,Ann,tie Bo,Ann,Ann Ann,Bo,", "Annwin Bodraw Boloss Ann"),
        ("player,opponent,player_score,opponent_score", "x,y,3,1 y,x,2,2 y,x,0,3", "xwin ydraw yloss"),
        ("home,away,home_score,away_score", "A,B,3,1 B,A,2,2 B,A,0,1", "Awin Bdraw Bloss"),
        ("winner_id,winner_name,loser_id,loser_name", "1,Ann,2,Bo 2,Bo,1,Ann", "Annwin Annloss"),
    ],
)
def test_matches_template_reads_each_result_notation(write_csv_files, query_input, header, rows, expected):
    init_role_columns(write_csv_files(games=format_csv(header, rows.split())), "matches")
    assert query_input("SELECT string_agg(concat(player, result), ' ' ORDER BY row) FROM Input") == expected
    assert ("draw" in load_states("game", "result")) == ("draw" in expected)


def test_winner_column_that_names_no_side_is_refused(write_csv_files):
    with pytest.raises(prmdb.QuestionError, match="winner cannot be winner: it never names one of the sides"):
        prmdb.init(write_csv_files(games="team1,team2,winner\nAnn,Bo,left\nBo,Ann,right\n"), "matches")


def test_covariate_of_winner_and_loser_follows_the_order_of_the_sides(write_csv_files, query_input):
    db = write_csv_files(games="tourney_date,winner,loser,w_age,l_age\n20240115,Ann,Bo,30,20\n20240116,Bo,Ann,20,30\n")
    init_role_columns(db, "matches", check=True, column={"covariates": "w_age - l_age AS age_gap"})
    values = "SELECT string_agg(concat(date, player, age_gap), ' ' ORDER BY row) FROM Input"
    assert query_input(values) == "2024-01-15Ann10 2024-01-16Ann10"


@pytest.mark.parametrize(("last_score", "states"), [("90,91", "away home"), ("90,90", "away draw home")])
def test_margins_template_has_draws_only_if_the_data_does(write_csv_files, last_score, states):
    rows = ["2024-01-01,A,B,301,280", f"2024-01-02,B,A,{last_score}"]
    init_role_columns(
        write_csv_files(games=format_csv("date,home,visitor,home_pts,visitor_pts", rows)), "margins", check=True
    )
    assert load_states("game", "result") == states.split()


@pytest.mark.parametrize(("days_between_games", "period"), [(0.4, "'1' WEEK"), (2, "'1' MONTH"), (50, "'2' YEAR")])
def test_period_is_sized_from_the_schedule(create_database, days_between_games, period):
    db = create_database(
        f"""CREATE TABLE games AS SELECT DATE '2000-01-03' + floor(range * {days_between_games})::INT AS date,
            'A' AS home, 'B' AS away, 1 AS hg, 0 AS ag FROM range(200)"""
    )
    prmdb.init(db, "league")
    assert f"INTERVAL {period}" in Path("model.yaml").read_text()


@pytest.mark.parametrize(
    ("covariates", "message"),
    [
        ("sesaon", "no column sesaon"),
        ("hg +", "not a list of columns"),
        ("date", "is of type DATE"),
        ("1", "fewer than two"),
    ],
)
def test_invalid_covariate_is_refused(write_csv_files, covariates, message):
    with pytest.raises(prmdb.QuestionError, match=message):
        prmdb.init(
            write_csv_files(games=format_csv("date,home,away,hg,ag")), "league", column={"covariates": covariates}
        )
