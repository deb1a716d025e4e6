//! The table of `--csv`: the JSON document, with a line for each result and a column for each value.

use anyhow::Result;
use serde_json::{Map, Value};

/// Nothing is written if there is no result.
pub fn table(document: &Value) -> Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    for (index, result) in document["results"].as_array().into_iter().flatten().enumerate() {
        let mut cells = Map::new();
        cells.insert("test".into(), document["test"].clone());
        // A result's `iterations` and `cq_moderation` come first, and so win over the settings'.
        for part in [result, &document["settings"], document] {
            flatten("", part, &mut cells);
        }
        cells.retain(|name, _| !name.starts_with("settings_"));
        if index == 0 {
            writer.write_record(cells.keys())?;
        }
        writer.write_record(cells.values().map(|value| match value {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            value => value.to_string(),
        }))?;
    }
    Ok(writer.into_inner()?)
}

/// Adds the values in `object` under names such as `host_cpu`. Lists are left out.
fn flatten(prefix: &str, object: &Value, cells: &mut Map<String, Value>) {
    for (name, value) in object.as_object().into_iter().flatten() {
        match value {
            Value::Array(_) => {}
            Value::Object(_) => flatten(&format!("{prefix}{name}_"), value, cells),
            value => _ = cells.entry(format!("{prefix}{name}")).or_insert_with(|| value.clone()),
        }
    }
}
