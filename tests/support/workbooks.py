"""Writes workbooks with openpyxl, xlwt and odfpy, none of which Plait reads them with."""

import io
from datetime import date


def xlsx(sheets, change=lambda book: None):
    import openpyxl

    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    change(book)
    return _saved(book.save)


def xls(sheets):
    import xlwt

    book, dated = xlwt.Workbook(), xlwt.easyxf(num_format_str="DD.MM.YYYY")
    for name, rows in sheets.items():
        sheet = book.add_sheet(name)
        for at, row in enumerate(rows):
            for column, cell in enumerate(row):
                sheet.write(at, column, cell, *[dated] * isinstance(cell, date))
    return _saved(book.save)


def ods(sheets):
    from odf import opendocument, table, text

    def cell_of(value):
        if isinstance(value, bool):
            return table.TableCell(valuetype="boolean", booleanvalue=value)
        if isinstance(value, date):
            return table.TableCell(valuetype="date", datevalue=value.isoformat())
        if isinstance(value, int | float):
            return table.TableCell(valuetype="float", value=value)
        cell = table.TableCell(**{"valuetype": "string"} if value else {})
        cell.addElement(text.P(text=value))
        return cell

    book = opendocument.OpenDocumentSpreadsheet()
    for name, rows in sheets.items():
        book.spreadsheet.addElement(sheet := table.Table(name=name))
        for row in rows:
            sheet.addElement(cells := table.TableRow())
            for value in row or [None]:
                cells.addElement(cell_of(value))
    return _saved(book.write)


def _saved(save):
    save(file := io.BytesIO())
    return file.getvalue()
