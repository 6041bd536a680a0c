//! A file of SQL, and the folder of tables that it runs on.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, anyhow, ensure};
use datafusion::common::TableReference;
use datafusion::logical_expr::LogicalPlan;
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::{DFParser, Statement};
use datafusion::sql::sqlparser::ast::Statement as Sql;

pub struct Script {
    /// One query, and any statements around it, such as those that make a view and drop it.
    pub statements: Vec<Statement>,
    tables: BTreeMap<String, PathBuf>,
}

pub fn gives_result(statement: &Statement) -> bool {
    matches!(statement, Statement::Explain(_))
        || matches!(statement, Statement::Statement(sql) if matches!(**sql, Sql::Query(_)))
}

impl Script {
    pub fn open(data: &Path, query: &Path) -> Result<Self> {
        let bytes = fs::read(query).with_context(|| format!("cannot read {}", query.display()))?;
        // A byte order mark selects UTF-16, and is removed.
        let (sql, _, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(!is_damaged, "{} is not UTF-8 text", query.display());
        // To the parser, only a line feed ends a comment.
        let sql = sql.replace("\r\n", "\n").replace('\r', "\n");
        let statements = Vec::from(DFParser::parse_sql(&sql)?);
        let queries = statements.iter().filter(|statement| gives_result(statement)).count();
        ensure!(queries == 1, "{} must hold one query, and holds {queries}", query.display());

        let tables =
            list_tables(data).with_context(|| format!("cannot read {}", data.display()))?;
        Ok(Self { statements, tables })
    }

    /// Plans `statement`, after `register` has added the folder's tables that it names.
    pub async fn plan<F: Future<Output = Result<()>>>(
        &self,
        context: &SessionContext,
        statement: &Statement,
        register: impl Fn(TableReference, PathBuf) -> F,
    ) -> Result<LogicalPlan> {
        let mut has_unknown = false;
        for table in context.state().resolve_table_references(statement)? {
            match self.tables.get(&table.table().to_lowercase()) {
                _ if context.table_exist(table.clone())? => {}
                Some(path) => register(table, path.clone()).await?,
                None => has_unknown = true,
            }
        }
        context.state().statement_to_plan(statement.clone()).await.map_err(
            |error| match has_unknown {
                true => {
                    anyhow!("{error}; the tables are: {:?}", Vec::from_iter(self.tables.keys()))
                }
                false => error.into(),
            },
        )
    }
}

fn list_tables(data: &Path) -> io::Result<BTreeMap<String, PathBuf>> {
    let mut tables = BTreeMap::new();
    for entry in fs::read_dir(data.canonicalize()?)? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let table = name.strip_suffix(".parquet").or(path.is_dir().then_some(&name));
        if let Some(table) = table.filter(|table| !table.starts_with(['.', '_'])) {
            tables.insert(table.to_owned(), path);
        }
    }
    Ok(tables)
}
