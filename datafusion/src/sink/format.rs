//! The file formats whose writers are bounded.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::datasource::file_format::csv::{CsvSerializer, CsvSink};
use datafusion::datasource::file_format::json::{JsonSerializer, JsonSink};
use datafusion::datasource::physical_plan::{FileSink, FileSinkConfig};
use datafusion::datasource::sink::{DataSink, DataSinkExec};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};

use super::budget::{Budget, Needs};
use super::text::TextSink;

pub(super) struct Format {
    pub(super) config: FileSinkConfig,
    writer: Writer,
}

enum Writer {
    #[cfg(feature = "parquet")]
    Parquet(Box<super::parquet::Parquet>),
    Text(Box<TextSink>),
}

impl Format {
    pub(super) fn of(node: &DataSinkExec) -> Option<Self> {
        #[cfg(feature = "parquet")]
        if let Some(parquet) = super::parquet::Parquet::of(node) {
            let config = parquet.config.clone();
            return Some(Self { config, writer: Writer::Parquet(Box::new(parquet)) });
        }
        let text = if let Some(csv) = node.sink().downcast_ref::<CsvSink>() {
            let (options, builder) = (csv.writer_options(), &csv.writer_options().writer_options);
            let serializer =
                CsvSerializer::new().with_builder(builder.clone()).with_header(builder.header());
            TextSink {
                config: csv.config().clone(),
                serializer: Arc::new(serializer),
                compression: options.compression.into(),
                compression_level: options.compression_level,
            }
        } else {
            let json = node.sink().downcast_ref::<JsonSink>()?;
            TextSink {
                config: json.config().clone(),
                serializer: Arc::new(JsonSerializer::new()),
                compression: json.writer_options().compression.into(),
                compression_level: json.writer_options().compression_level,
            }
        };
        Some(Self { config: text.config.clone(), writer: Writer::Text(Box::new(text)) })
    }

    pub(super) fn needs(&self) -> Needs {
        match &self.writer {
            #[cfg(feature = "parquet")]
            Writer::Parquet(parquet) => parquet.needs(),
            Writer::Text(text) => text.needs(),
        }
    }

    pub(super) async fn write(
        &self,
        input: SendableRecordBatchStream,
        budget: &Budget,
        context: &TaskContext,
        totals: &ExecutionPlanMetricsSet,
    ) -> Result<u64> {
        let context = budget.context(context)?;
        let (rows, metrics) = match &self.writer {
            #[cfg(feature = "parquet")]
            Writer::Parquet(parquet) => parquet.write(input, budget, &context).await?,
            Writer::Text(text) => (DataSink::write_all(&**text, input, &context).await?, None),
        };
        add_up(totals, metrics.unwrap_or_default());
        Ok(rows)
    }
}

/// Keeps one metric of each name, so that they do not grow with the partitions.
fn add_up(totals: &ExecutionPlanMetricsSet, more: MetricsSet) {
    let known = totals.clone_inner();
    for metric in more.iter() {
        match known.iter().find(|total| total.value().name() == metric.value().name()) {
            // Clones of a value share its counter.
            Some(total) => total.value().clone().aggregate(metric.value()),
            None => totals.register(Arc::clone(metric)),
        }
    }
}
