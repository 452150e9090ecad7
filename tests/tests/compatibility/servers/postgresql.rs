//! PostgreSQL: one process accepts, and forks another for each connection.

use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use rsocket_tests::harness::Job;

use crate::servers::site::{NOBODY, Site, ask_until};
use crate::servers::text::{assert_same, letters, number_after};

cases! {
    keeps_pgbench_accounts_balanced,
    copies_batches_in_and_out,
    #[ignore = "long: tests/run --full runs it"]
    copies_a_table_in_and_out,
    answers_psycopg_on_uvloop,
    answers_pdo_pgsql,
}

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/programs");
/// The environment in which `tests/run` installs `programs/requirements.txt`.
const PYTHON: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../target/tools/python/bin/python"
);

struct Postgres<'a> {
    site: &'a Site,
    port: u16,
    _server: Job,
}

/// Debian keeps the server's programs off the path, in a folder for each version.
fn program(name: &str) -> String {
    let versions =
        fs::read_dir("/usr/lib/postgresql").expect("PostgreSQL, which tests/run installs");
    let folders = versions.flatten().map(|version| version.path().join("bin"));
    let folder: Option<PathBuf> = folders.filter(|bin| bin.join("postgres").exists()).max();
    let path = folder.expect("a PostgreSQL server").join(name);
    path.display().to_string()
}

/// PostgreSQL refuses to run as root.
fn as_owner(site: &Site, name: &str, arguments: &str) -> Command {
    let mut command = site.command(&format!("{} -D data {arguments}", program(name)));
    if site.is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

impl<'a> Postgres<'a> {
    fn start(site: &'a Site) -> Self {
        fs::create_dir(site.path("data")).expect("the data folder");
        if site.is_root() {
            chown(site.path("data"), Some(NOBODY), Some(NOBODY)).expect("chown");
        }
        let options = "--no-sync --auth trust --username test";
        Job::run(&mut as_owner(site, "initdb", options)).assert_success();
        let port = site.port();
        let options = format!("-h 127.0.0.1 -p {port} -k '' -F");
        let postgres = Self {
            site,
            port,
            _server: site.serve(&mut as_owner(site, "postgres", &options), port),
        };
        ask_until("PostgreSQL is ready", || {
            let probe = site.start(&postgres.client("pg_isready", ""));
            probe.finish().status.success()
        });
        postgres
    }

    fn client(&self, name: &str, arguments: &str) -> String {
        let (program, port) = (program(name), self.port);
        format!("env PGDATABASE=postgres {program} -h 127.0.0.1 -p {port} -U test {arguments}")
    }

    #[track_caller]
    fn query(&self, statement: &str, redirection: &str) -> String {
        let arguments = format!("--no-psqlrc -At -c '{statement}' {redirection}");
        self.site.run(&self.client("psql", &arguments))
    }
}

impl Drop for Postgres<'_> {
    /// PostgreSQL's children leave the job's process group, and a kill would leave its shared memory behind.
    fn drop(&mut self) {
        let _ = as_owner(self.site, "pg_ctl", "stop --mode immediate").output();
    }
}

fn keeps_pgbench_accounts_balanced(site: &Site) {
    const CLIENTS: u64 = 4;
    const TRANSACTIONS: u64 = 1500;
    /// Seven statements and their replies, with the shortest numbers in them.
    const TRANSACTION_BYTES: u64 = 560;
    let postgres = Postgres::start(site);
    site.run(&postgres.client("pgbench", "--initialize"));
    site.assert_share("PostgreSQL for pgbench", || {
        let options = format!("--client {CLIENTS} --jobs 2 --transactions {TRANSACTIONS}");
        let report = site.run(&postgres.client("pgbench", &options));
        number_after("actually processed: ", &report) * TRANSACTION_BYTES
    });
    let history = postgres.query("SELECT count(*) FROM pgbench_history", "");
    assert_eq!(history, format!("{}\n", CLIENTS * TRANSACTIONS));
    let moved = postgres.query("SELECT sum(delta) FROM pgbench_history", "");
    for (column, table) in [("a", "accounts"), ("t", "tellers"), ("b", "branches")] {
        let statement = format!("SELECT sum({column}balance) FROM pgbench_{table}");
        assert_eq!(postgres.query(&statement, ""), moved, "{table}");
    }
}

/// Makes the table `lines`, and returns rows for it.
fn prepare_lines(postgres: &Postgres<'_>, count: usize) -> Vec<String> {
    postgres.query(
        "CREATE UNLOGGED TABLE lines (number int PRIMARY KEY, line text)",
        "",
    );
    let text = letters(3, count + 1900);
    let row = |number: usize| format!("{number}\t{}\n", &text[number..][..number * 7 % 1900]);
    (0..count).map(row).collect()
}

/// A ring holds a whole batch, so none spills however slow its reader is.
fn copies_batches_in_and_out(site: &Site) {
    const BATCH: usize = 200;
    let postgres = Postgres::start(site);
    let rows = prepare_lines(&postgres, 400 * BATCH);
    let (mut load, mut dump) = (String::new(), String::new());
    for (batch, first) in rows.chunks(BATCH).zip((0..).step_by(BATCH)) {
        load += &format!("COPY lines FROM STDIN;\n{}\\.\n", batch.concat());
        dump += &format!(
            "COPY (SELECT * FROM lines WHERE number >= {first} ORDER BY number LIMIT {BATCH}) \
             TO STDOUT;\n"
        );
    }
    let psql = |script: &str| {
        site.write("script", script);
        site.run(&postgres.client("psql", "--no-psqlrc -v ON_ERROR_STOP=1 -f script"))
    };
    let rows = rows.concat();
    site.assert_share("PostgreSQL COPY in, in batches", || {
        psql(&load);
        rows.len() as u64
    });
    site.assert_share("PostgreSQL COPY out, in batches", || {
        assert_same("the rows", &psql(&dump), &rows);
        rows.len() as u64
    });
}

fn copies_a_table_in_and_out(site: &Site) {
    const ROWS: usize = 100_000;
    let postgres = Postgres::start(site);
    let rows = prepare_lines(&postgres, ROWS).concat();
    site.write("rows", &rows);
    site.assert_share_of_flood("PostgreSQL COPY in", || {
        let report = postgres.query("COPY lines FROM STDIN", "< rows");
        assert_eq!(report, format!("COPY {ROWS}\n"));
        rows.len() as u64
    });
    site.assert_share_of_flood("PostgreSQL COPY out", || {
        let statement = "COPY (SELECT * FROM lines ORDER BY number) TO STDOUT";
        assert_same("the rows", &postgres.query(statement, ""), &rows);
        rows.len() as u64
    });
}

/// `client` has PostgreSQL reverse each line of its input, with one query for each.
fn answers_queries(site: &Site, what: &str, client: &str) {
    const QUERIES: usize = 3000;
    let postgres = Postgres::start(site);
    let (mut lines, mut reversed) = (String::new(), String::new());
    for number in 0..QUERIES {
        let line = letters(number, 2000);
        lines.extend(line.chars().chain(['\n']));
        reversed.extend(line.chars().rev().chain(['\n']));
    }
    site.write("lines", &lines);
    let port = postgres.port;
    let settings = format!(
        "PGHOST=127.0.0.1 PGPORT={port} PGUSER=test PGDATABASE=postgres PGCLIENTENCODING=UTF8"
    );
    site.assert_share(what, || {
        let answers = site.run(&format!("{settings} {client} < lines"));
        assert_same("the answers", &answers, &reversed);
        // One direction's payload, so that the floor holds for each.
        lines.len() as u64
    });
}

/// libpq reads and writes the socket, and libuv registers it with epoll through io_uring.
fn answers_psycopg_on_uvloop(site: &Site) {
    let client = format!("'{PYTHON}' '{SOURCES}/queries.py'");
    answers_queries(site, "PostgreSQL for psycopg on uvloop", &client);
}

/// PHP loads the extension, and libpq with it, with `RTLD_DEEPBIND`.
fn answers_pdo_pgsql(site: &Site) {
    let client = format!("php '{SOURCES}/queries.php'");
    answers_queries(site, "PostgreSQL for pdo_pgsql", &client);
}
